# The manual. scripts/docs builds it.
site_name: code_agent
site_description: One Task/Event API over Claude Code, Codex and a native agent loop
strict: true
use_directory_urls: false  # so that the built pages also open from disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Start:
      - index.md
      - quickstart.md
  - Guides:
      - tasks.md
      - configuration.md
      - permissions.md
      - hooks.md
      - diffs.md
      - sessions.md
      - tools.md
      - mcp.md
      - cli.md
      - testing.md
  - Adapters:
      - claude.md
      - codex.md
      - native.md
      - providers.md
      - migrating.md
      - adapters.md
  - Advanced:
      - parallel.md
      - teams.md
      - memory.md
      - batch.md
      - backends.md
      - scaling.md
      - temporal-workflows.md
      - observability.md
  - Reference:
      - options.md
      - api.md
      - capabilities.md
      - limits.md
      - versions.md
  - Project:
      - architecture.md
      - benchmarks.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/mkdocs_hooks.py]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters]
          options:
            allow_inspection: false  # it reads the source, so the package need not be installed
            preload_modules: [code_agent_claude, code_agent_codex, code_agent_native]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_source: false
