"""Attribution methods, which score each entry of an input by its effect on an output."""
