# Each expression drops the replica's labels, so that a change of leader neither doubles nor restarts an alert.
groups:
  - name: migfit
    rules:
      - alert: MigfitOomAfterShrink
        expr: sum(increase(migfit_ooms_after_shrink_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A pod ran out of GPU memory on a smaller device that migfit chose.
          description: Find it with `kubectl get events -A --field-selector reason=OutOfGpuMemory`.
      - alert: MigfitLongWaitForSlice
        # The chart puts metrics.prometheusRule.longWaitMinutes in place of the 30.
        expr: max by (profile) (migfit_longest_wait_seconds{profile!="whole"}) > 30 * 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pod has waited {{ $value | humanizeDuration }} for a slice of profile {{ $labels.profile }}.
          description: A NoSuchGpu Event means that it can never run. Otherwise `kubectl describe gpunodes` shows who holds the room.
      - alert: MigfitCpuFallback
        expr: sum(increase(migfit_cpu_fallbacks_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A JAX pod held a GPU and seems to have run on the CPU.
          description: Find it with `kubectl get events -A --field-selector reason=CpuFallback`.
      - alert: MigfitUnhealthyDevice
        expr: max by (node) (migfit_unhealthy_devices) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A GPU device on {{ $labels.node }} takes no new pod after a fault.
          description: The fault is named in `kubectl describe gpunode {{ $labels.node }}`.
      - alert: MigfitNoLeader
        expr: absent(migfit_leader == 1)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No replica of migfit's controller leads, or none is scraped.
          description: Without a leader no slice is carved and no run is recorded, and the other alerts are silent.
      - alert: MigfitCertificateExpiring
        expr: min(migfit_certificate_expiry_timestamp_seconds) - time() < 24 * 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The certificate of migfit's webhook has less than a day left.
          description: Once it has expired, pods are admitted unchanged. See the controller's log, and cert-manager's if it issues it.
