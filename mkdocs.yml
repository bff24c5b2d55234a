site_name: ravine
theme: readthedocs
nav:
  - Start: index.md
  - Training with fit: training.md
  - First-order optimizers: optimizers.md
  - Hessian-free: hessian-free.md
  - Direct second-order methods: direct-methods.md
  - Choosing an optimizer: choosing.md
  - Racing optimizers: compare.md
  - Recurrent layers: recurrent.md
  - Language models: text.md
  - Echo state networks: reservoirs.md
  - Forecasting: forecasting.md
  - Scaling out: scaling.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - API reference: reference.md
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
            docstring_options: { warnings: false }
