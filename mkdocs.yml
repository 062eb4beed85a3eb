site_name: samestep
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  requirements.txt
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
nav:
  - index.md
  - tutorial.md
  - lanes.md
  - How to:
      - ranks.md
      - plain-loop.md
      - trainer.md
      - lightning.md
      - training.md
      - data.md
      - collectives.md
      - checkpoints.md
      - trace.md
      - clusters.md
      - sharding.md
      - lost-hosts.md
      - recipes.md
      - troubleshooting.md
  - Look-up:
      - reference.md
      - performance.md
      - checkpoint-format.md
      - CHANGELOG.md
      - architecture.md
