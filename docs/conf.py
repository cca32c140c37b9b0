"""Sphinx configuration. From the repository's root: `python -m sphinx -W -c docs . build/site`."""

import sys
from importlib.metadata import version as get_version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "tools"))

project = "hwnoise"
release = get_version(project)
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "site_extension",
]

# The source directory is the repository's root, so that links resolve as they do in the repository.
root_doc = "docs/index"
include_patterns = ["docs/**", "*.md", "calibration/README.md", "hwnoise/**/CREDITS.md"]
exclude_patterns = ["build", ".*"]
default_role = "code"
highlight_language = "text"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
smartquotes = False  # they would turn the `--` of an option into a dash

autodoc_default_options = {"members": True, "inherited-members": "BaseModel,BaseException,tuple,Module"}
autodoc_typehints = "none"  # the docstrings give the types
add_module_names = False
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_param = napoleon_use_rtype = False  # otherwise, words in a type link to unrelated attributes
maximum_signature_line_length = 90
copybutton_exclude = ".gp, .go"

html_theme = "furo"
html_title = f"hwnoise {release}"
html_math_renderer = "mathml"
html_static_path = ["static/css"]
html_css_files = ["manual.css"]
html_extra_path = ["static/index.html"]
html_show_copyright = html_show_sphinx = html_copy_source = False
