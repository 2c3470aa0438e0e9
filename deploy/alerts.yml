# Prometheus rules for `depthguard serve`. docs/deploying.md says what to do about each.
# Call the scrape job depthguard. DepthguardDown finds one of another name only once it has answered.
groups:
  - name: depthguard
    rules:
      - alert: DepthguardAttackSuspected
        expr: >
          depthguard_shift_evidence{test="tail"} >= 1
          unless ignoring(test) depthguard_shift_evidence{test="body"} >= 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: More images are flagged than promised, and the rest look as they did.

      - alert: DepthguardDrift
        expr: depthguard_shift_evidence{test="body"} >= 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The traffic no longer looks like the calibration images, so the promised rate may not hold.

      # A large drift, or an attack that comes with one, silences the first rule.
      - alert: DepthguardFlagsTooMany
        expr: >
          rate(depthguard_flagged_total[15m]) / rate(depthguard_images_total[15m]) > 2 * depthguard_promised_fpr
          and increase(depthguard_flagged_total[15m]) > 50
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over twice the promised share of images is flagged.

      # A few marks fall on honest images.
      - alert: DepthguardProbing
        expr: >
          sum without(test) (increase(depthguard_probing_total[15m]))
          > 20 + 0.002 * increase(depthguard_images_total[15m])
        labels: {severity: warning}
        annotations:
          summary: Someone is sending many variants of an image, or many odd images.

      - alert: DepthguardMonitorDown
        expr: increase(depthguard_unmonitored_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Verdicts are given without the monitor, whose store is down or slow.

      # 1 for each job that has ever been this service. It feeds itself, so that no outage outlasts it.
      - record: job:depthguard:known
        expr: group by(job) (depthguard_promised_fpr or last_over_time(job:depthguard:known[1d]))

      - alert: DepthguardDown
        expr: >
          (up == 0 and on(job) (job:depthguard:known or up{job="depthguard"}))
          or (job:depthguard:known unless on(job) up)
          or (absent(up{job="depthguard"}) unless on() job:depthguard:known)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The service does not answer, or its target is gone.

      - alert: DepthguardNotChecking
        expr: >
          sum without(route, status) (rate(depthguard_requests_total{route=~"check|infer", status=~"5.."}[5m]))
          / sum without(route, status) (rate(depthguard_requests_total{route=~"check|infer"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail, or find the queue full.

      - alert: DepthguardReloadFailed
        expr: depthguard_reload_failed == 1
        labels: {severity: warning}
        annotations:
          summary: The new guard could not be loaded, and the old one is serving.

      - alert: DepthguardLogIncomplete
        expr: sum without(kind) (increase(depthguard_log_dropped_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Verdicts or images are not reaching the log.
