project = "trioturns"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
default_role = "py:obj"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
html_theme = "furo"
html_title = "trioturns"
html_show_copyright = False
