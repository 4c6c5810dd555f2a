apiVersion: 1
providers:
  - name: cpmon
    type: file
    options:
      path: /exported
