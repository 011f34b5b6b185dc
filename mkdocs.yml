site_name: stein_ext
site_dir: build/site
strict: true
use_directory_urls: false # so that the site opens from the disk
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
hooks: [tools/reference.py]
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
      [check.md, tests.md, other-models.md, lsd.md, estimates.md, methods.md, kernels.md, conventions.md,
       command-line.md, distributed.md, backend.md, reference.md]
  - Evidence and design: [performance.md, study.md, architecture.md]
