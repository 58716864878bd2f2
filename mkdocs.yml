# The manual as a site: `make docs`. Paths are the repository's own; see docs/site/repository.py.
site_name: widelimit
use_directory_urls: false  # so that the pages also open as files

nav:
  - Overview: README.md
  - Tutorial:
      - docs/tutorial.md
  - How to:
      - docs/install.md
      - docs/verifying.md
      - Reproduce the papers' experiments: docs/reproductions.md
      - docs/checking.md
      - docs/formulas.md
      - docs/python.md
      - docs/sequences-and-graphs.md
      - docs/symbolic.md
      - docs/propagation.md
      - docs/finite-width.md
      - docs/inference.md
      - docs/tuning.md
      - docs/training.md
      - docs/gradients.md
      - docs/pytorch.md
      - docs/large-jobs.md
      - docs/neural-tangents.md
  - Explanation:
      - docs/concepts.md
      - docs/statistics.md
      - docs/accuracy.md
      - docs/architecture.md
      - docs/compiler.md
  - Reference:
      - docs/models.md
      - docs/activations.md
      - docs/parameters.md
      - docs/command-line.md
      - docs/data.md
      - docs/claims.md
      - docs/performance.md
      - docs/development.md
  - API reference:
      - All names: docs/reference.md  # docs/site/reference.py adds the pages after it

exclude_docs: |
  /site/*
  !/site/style.css

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # its fonts would come from the network
  features: [content.code.copy, navigation.footer, navigation.sections]
extra:
  generator: false
extra_css: [docs/site/style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub's

hooks:
  - docs/site/repository.py
  - docs/site/reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # it reads the source, so it needs none of the extras
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            signature_crossrefs: true

watch: [README.md, kernels, limits, src, verify]
