"""The tier behind `directory=`."""
