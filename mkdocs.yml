site_name: laplacebnn
strict: true
use_directory_urls: false
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            members: false
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Choosing: choosing.md
  - Examples: examples.md
  - Estimators: estimators.md
  - Effects, totals and rows that matter: questions.md
  - The evidence framework: evidence.md
  - Likelihoods: likelihoods.md
  - Measurements: measurements.md
  - Curves and physical models: curves.md
  - Many curves: many-curves.md
  - Groups, time and space: dependence.md
  - The next measurement: selection.md
  - Trained networks: trained-networks.md
  - Calibration: calibration.md
  - Diagnostics: diagnostics.md
  - Other inference methods: methods.md
  - The flow VAE: vae.md
  - Likelihood-free VI: likelihood-free.md
  - Topic models: topics.md
  - Plots: plots.md
  - Saving and loading: storage.md
  - Shipping a model: shipping.md
  - Machines and GPUs: scaling-out.md
  - Migrating: migrating.md
  - Limits: limits.md
  - Gallery: gallery.md
  - Benchmarks: benchmarks.md
  - Glossary: glossary.md
  - API reference: api.md
  - Contributing: contributing.md
