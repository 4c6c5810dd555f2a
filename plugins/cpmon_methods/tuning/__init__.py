"""What `auto` adds to the papers' methods, so that they cope with late labels and estimated weights.

Each class here extends a paper's method with options that the paper does not have, and is installed under
that method's name. `auto` sets these options, and a pinned method may. Without them the paper's rule runs
unchanged. The papers' modules import nothing from here.
"""
