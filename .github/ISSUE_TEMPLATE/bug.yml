name: Something is wrong
description: A wrong result, an error, a slow loss or an install that fails.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: What you ran, what you expected, and the whole error. A short script helps most.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `python -m warp_rnnt doctor --json`
      description: >-
        Run it where the fault happens. It lets us replay your machine. It shows the paths of your
        Python and packages, which you may blank out. If warp-rnnt did not install, paste the
        installer's output.
      render: json
    validations:
      required: true
