"""What runs inside the ranks of a measured job."""
