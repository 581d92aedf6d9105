"""One renderer for each format. They decide nothing."""
