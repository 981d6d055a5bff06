site_name: fastnn-client
site_description: A PyTorch client for NVIDIA Triton Inference Server
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    primary: teal
    accent: teal

nav:
  - Quickstart: index.md
  - Requests:
      - batches.md
      - streaming.md
      - deployments.md
      - production.md
      - performance.md
  - Datasets:
      - processors.md
      - vision.md
      - generation.md
      - language-modeling.md
      - speech-recognition.md
      - evaluation.md
      - long-runs.md
      - files.md
      - reports.md
      - load-tests.md
      - scores.md
      - training.md
      - distributed.md
  - Models:
      - export.md
      - serving.md
  - Look-up:
      - cli.md
      - migration.md
      - architecture.md
      - Client reference: reference/client.md
      - Workflow reference: reference/workflows.md
      - Processor reference: reference/processors.md

markdown_extensions:
  - tables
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
          paths: [.]
          options:
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
