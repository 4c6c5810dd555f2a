# One notification for one incident. Give "pager" and "tickets" your integrations.
route:
  receiver: nobody
  # Each alert is a group of its own, so a new one does not send the others again.
  group_by: ["..."]
  # No reminders. This needs --data.retention=8760h; without it, one comes every five days.
  repeat_interval: 365d
  routes:
    - matchers: ['severity="critical"']
      receiver: pager
    - matchers: ['severity="warning"']
      receiver: tickets

receivers:
  - name: nobody
  - name: pager
  - name: tickets
