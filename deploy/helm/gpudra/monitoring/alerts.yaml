# Prometheus rules. They expect the job `gpudra` and a label `node`, as the chart's PodMonitor sets them.
groups:
  - name: gpudra
    rules:
      - alert: GpudraDown
        expr: max by (node) (up{job="gpudra"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "gpudra on {{ $labels.node }} does not answer, so GPU pods there can neither start nor end. Read its pod's log."
      - alert: GpudraNotReady
        expr: max by (node) (gpudra_ready) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} offers no working GPU. `kubectl gpu status {{ $labels.node }}` has the cure."
      - alert: GpuUnhealthy
        expr: min by (node, gpu) (gpudra_gpu_healthy) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} on {{ $labels.node }} is sick. `kubectl gpu status {{ $labels.node }}` has the cure."
      - alert: GpudraProblem
        expr: >-
          max by (node, gpu, reason) (gpudra_problems{reason!~"Cordoned|DriverReleased|ModeSwitchBlocked|ComputeModeRestricted"})
          unless on (node, gpu) gpudra_gpu_healthy == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} reports {{ $labels.reason }}. `kubectl gpu status {{ $labels.node }}` has the cure."
      - alert: GpuPreparesFailing
        expr: sum by (node) (increase(gpudra_claim_operation_duration_seconds_count{result="error"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Claims keep failing on {{ $labels.node }}. `kubectl gpu why POD` has the cure."
      - alert: GpuHot
        expr: max by (node, gpu) (gpudra_gpu_temperature_celsius) > 90
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} on {{ $labels.node }} is at {{ $value }} °C. Check the node's cooling."
