site_name: dask-zarrops
# The README is the first page, so that links are the same in the repository and on the site.
docs_dir: .
site_dir: site
exclude_docs: |
  *
  !/README.md
  !/CHANGELOG.md
  !/CONTRIBUTING.md
  !/docs/**
  !/assets/**
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_options: {warn_unknown_params: false}
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            inherited_members: true
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: README.md
  - docs/concepts.md
  - Recipes:
      - Microscopy: docs/recipes/microscopy.md
      - Climate: docs/recipes/climate.md
      - Genetics: docs/recipes/genetics.md
  - Analysing:
      - docs/plugin.md
      - docs/statistics.md
      - docs/xarray.md
      - docs/groups.md
  - Saving:
      - docs/writing.md
      - docs/copying.md
      - docs/meaning.md
      - docs/failures.md
      - docs/layout.md
  - Running:
      - docs/clusters.md
      - docs/gpu.md
      - docs/command-line.md
      - docs/configuration.md
  - Reference:
      - docs/api.md
      - docs/reference.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - Developing:
      - docs/architecture.md
      - CONTRIBUTING.md
