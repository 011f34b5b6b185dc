site_name: stein_ext
site_dir: build/site
strict: true
use_directory_urls: false # so that the site opens from the disk
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/docstrings.py]
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
nav:
  - Start here: index.md
  - install.md
  - Walk-throughs: [guides/sampler.md, guides/model.md, guides/building.md]
  - Understanding: [reading.md, theory.md, papers.md]
  - Using:
      [samples.md, check.md, tests.md, dependence.md, other-models.md, lsd.md, answers.md, estimates.md, methods.md, kernels.md, conventions.md,
       sketch.md, command-line.md, distributed.md, backend.md, jax.md, reference.md]
  - Evidence and design: [performance.md, study.md, architecture.md]
