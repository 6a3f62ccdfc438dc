site_name: dynx
site_description: Bayesian inference in dynamical systems, as a NumPyro extension
theme:
  name: material
  font: false
  features: [content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_source: false, heading_level: 3, members: false, show_bases: false, docstring_options: {warnings: false}}
nav:
  - First model: index.md
  - Handlers: handlers.md
  - Which method: choosing.md
  - Latent forces: latent-forces.md
  - ODE solvers: ode-solvers.md
  - Events and doses: events.md
  - Reactions: reactions.md
  - Steps that draw: drawn-steps.md
  - Sampling the path: paths.md
  - Control: control.md
  - Tables and panels: data.md
  - Time series: time-series.md
  - Fitting: fitting.md
  - Checking a fit: checking.md
  - Forecasts and scores: workflow.md
  - Gallery: gallery.md
  - Mathematics and limits: mathematics.md
  - Performance: performance.md
  - From other libraries: coming-from.md
  - Adding a filter: extending.md
  - Architecture: architecture.md
  - API: api.md
