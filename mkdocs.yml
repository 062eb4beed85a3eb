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
  - ranks.md
  - tutorial.md
  - How to:
      - migration.md
      - plain-loop.md
      - trainer.md
      - lightning.md
      - peft.md
      - data.md
      - losses.md
      - evaluation.md
      - optimizers.md
      - loops.md
      - precision.md
      - streaming.md
      - sequences.md
      - checkpoints.md
      - trace.md
      - weights.md
      - object-stores.md
      - sharding.md
      - collectives.md
      - reports.md
      - launchers.md
      - clusters.md
      - troubleshooting.md
  - Recipes:
      - image-recipe.md
      - image-data.md
      - text-recipe.md
  - How it works:
      - lanes.md
      - agreement.md
      - resuming.md
      - performance.md
  - Look-up:
      - interface.md
      - reference.md
      - command.md
      - checkpoint-format.md
      - compatibility.md
      - CHANGELOG.md
  - Developing:
      - contributing.md
      - architecture.md
      - fronts.md
