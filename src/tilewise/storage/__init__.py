"""Private: the kinds of storage other than one plain tensor, each with its lowering."""
