"""A PyG dataset, in a module of its own because importing PyG takes seconds."""

import numpy as np
import torch
from torch_geometric.data import Data, Dataset


class Graphs(Dataset):
    def __init__(self, paths, transform):
        super().__init__(None, transform)
        self.paths = paths

    def len(self):
        return len(self.paths)

    def get(self, idx):
        return Data(pos=torch.from_numpy(np.load(self.paths[idx])[0]))
