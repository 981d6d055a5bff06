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
  - Request and stream:
      - batches.md
      - streaming.md
      - deployments.md
      - production.md
      - services.md
  - Score:
      - evaluation.md
      - files.md
      - predictions.md
      - reports.md
  - Compare and load-test:
      - comparing.md
      - load-tests.md
  - Tasks:
      - text.md
      - search.md
      - vision.md
      - language-models.md
      - speech.md
      - processors.md
  - Bring a model:
      - shipping.md
      - export.md
      - serving.md
      - training.md
  - Look up:
      - cli.md
      - scores.md
      - performance.md
      - platforms.md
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
            heading_level: 3
            members: false  # each page lists its own, as whatever is shown is a promise
            inherited_members: true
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
