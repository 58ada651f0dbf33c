"""What is installed, and loading it: the host library, and device code for each GPU."""
