"""The tier behind `remote=`."""
