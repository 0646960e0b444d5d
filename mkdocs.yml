site_name: edge-uq
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would load its script from another site.
hooks: [scripts/manual_pages.py]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # It is to read the installed package. In the root it would find edge_uq/ alone, without the other folders.
          paths: [docs]
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            show_signature_annotations: true
nav:
  - index.md
  - Tutorial: tutorial.md
  - methods.md
  - Making a model: [data.md, training.md, own-models.md, calibration.md, new-camera.md, evaluation.md]
  - Using it: [inference.md, embedding.md, service.md, standalone.md, engines.md]
  - Shipping it: [platforms.md, updates.md, hazards.md]
  - Reference: [commands.md, api.md, formats.md, glossary.md, changelog.md]
  - Evidence: [model-card.md, performance.md, papers.md, combalia-results.md, unseen_diagnoses-results.md, ge-results.md]
  - Contributing: [contributing.md, architecture.md, development.md]
