title: Learning from Data You Cannot Fully Trust
author: The bdrlib authors
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [".*", "**.ipynb", _build, build, dist, results, tests, "*.md"]

# The public address. Set it with `make address URL=https://github.com/OWNER/NAME`.
repository:
  url: ""
  branch: main

execute:
  execute_notebooks: cache
  timeout: 600

parse:
  myst_enable_extensions: [attrs_block, colon_fence, dollarmath]

sphinx:
  recursive_update: true # Without it, theme options remove the Colab button.
  extra_extensions: [sphinx-mathjax-offline, sphinx.ext.autodoc, sphinx.ext.napoleon]
  local_extensions:
    book_extension: tools
  config:
    nb_execution_raise_on_error: true # Without it, a second build hides a failed cell.
    nb_merge_streams: true
    # Live controls need a kernel, so pages show their text and load no widget scripts.
    nb_ipywidgets_js: {}
    nb_mime_priority_overrides: [[html, application/vnd.jupyter.widget-view+json, null]]
    bibtex_default_style: plain
    autodoc_member_order: bysource
    autodoc_typehints: none
    default_role: literal
    napoleon_use_param: false  # or "a, b : ..." is printed once for each name
    napoleon_custom_sections: [[Attributes, params_style]]
    strip_signature_backslash: true # Without it, coef_ loses its underscore.
    html_static_path: [book/_static]
    html_css_files: [book.css]
    html_theme_options:
      navbar_persistent: [] # Without it, phones cannot open the contents.
