"""Training for a number of steps, not of epochs. This replaces `except StopIteration` and `itertools.cycle`."""

import torch

from epochless import DataLoader


def main():
    torch.manual_seed(0)
    inputs = torch.randn(100, 1)
    dataset = torch.utils.data.TensorDataset(inputs, 3 * inputs + 1)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(batches):
        for x, y in batches:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()

    with DataLoader(dataset, batch_size=10, shuffle=True, num_workers=2) as loader:
        print(f"a pass has {len(loader)} batches")

        train(loader.steps(25))  # across passes, each shuffled anew
        print(f"after steps(25): step {loader.step}, epoch {loader.epoch}")

        train(loader.steps(until=62))  # carries on in the middle of the pass
        print(f"after steps(until=62): step {loader.step}, epoch {loader.epoch}")

        loader.reset()  # drops the rest of the pass
        train(loader.steps(1))
        print(f"after reset() and steps(1): step {loader.step}, epoch {loader.epoch}")

    print(f"learned y = {model.weight.item():.1f} x + {model.bias.item():.1f}")


if __name__ == "__main__":
    main()
