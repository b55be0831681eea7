site_name: polyad
strict: true
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options:
              warn_missing_types: false
exclude_docs: "*.py"
nav:
  - index.md
  - Tutorials:
      - tutorial-fluorescence.md
      - tutorial-neurons.md
      - tutorial-arrays.md
      - tutorial-counts.md
      - tutorial-images.md
      - coming-from.md
  - Fitting:
      - fitting.md
      - measured-data.md
      - losses.md
      - parafac2.md
      - fluorescence.md
      - calibration.md
      - clustering.md
      - large-data.md
  - Trusting:
      - verdict.md
      - rank.md
      - trust.md
      - bounds.md
      - proof.md
  - Reference:
      - command-line.md
      - files.md
      - api.md
      - glossary.md
      - benchmarks.md
      - architecture.md
      - references.md
  - Appendix:
      - comon.md
      - ding.md
