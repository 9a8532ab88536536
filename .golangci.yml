version: "2"

run:
  tests: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - misspell
    - nolintlint
    - unconvert
    - wastedassign
  settings:
    errorlint:
      # A second error is sometimes quoted on purpose, so that it does not match.
      errorf: false
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling # unchecked Close, Flush and printing

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
