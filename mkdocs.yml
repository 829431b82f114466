site_name: tilewise
site_description: Dense and block-sparse tiled tensor algebra on CPUs, GPUs and MPI clusters
strict: true
use_directory_urls: false  # so that the pages can also be opened as files
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # the default fonts would be fetched from the internet
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [dataclasses, "docs/interface.py:AtRunTime"]
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Getting started:
      - install.md
      - tutorial.md
      - numpy.md
      - tiledarray.md
  - For chemists:
      - ccsd.md
      - pyscf.md
      - fcidump.md
      - methods.md
      - wick.md
      - nested.md
  - For physicists:
      - networks.md
      - symmetry.md
      - fermions.md
      - gradients.md
  - Running faster:
      - gpu.md
      - clusters.md
      - programs.md
      - profiling.md
      - performance.md
  - Features:
      - arrays.md
      - expressions.md
      - structure.md
      - linalg.md
      - solvers.md
      - sparse.md
      - files.md
      - settings.md
      - logic.md
  - Reference:
      - reference/index.md
      - reference/arrays.md
      - reference/expressions.md
      - reference/options.md
      - reference/numpy.md
      - reference/linalg.md
      - reference/solvers.md
      - reference/sparse.md
      - reference/chem.md
      - reference/logic.md
      - reference/compute.md
  - Extending:
      - extending/backends.md
      - extending/tasks.md
      - extending/cuda-layer.md
  - Internals:
      - architecture.md
      - internals/cpu-kernels.md
      - internals/cuda-kernels.md
      - internals/portable-gpu.md
