# For `promtool test rules`. Each alert fires for the node `bad`, and never for `good`.
rule_files: [../deploy/helm/gpudra/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="gpudra", node="bad"}', values: 0x40}
      # During an upgrade a node has two pods.
      - {series: 'up{job="gpudra", node="good", pod="old"}', values: 1x40}
      - {series: 'up{job="gpudra", node="good", pod="new"}', values: 0x40}
      - {series: 'gpudra_ready{node="bad"}', values: 0x40}
      - {series: 'gpudra_ready{node="good"}', values: 0x3 1x37}
      - {series: 'gpudra_gpu_healthy{node="bad", gpu="a"}', values: 0x40}
      - {series: 'gpudra_gpu_healthy{node="good", gpu="a"}', values: 1x40}
      - {series: 'gpudra_problems{node="bad", gpu="a", reason="FatalXid"}', values: 1x40}
      - {series: 'gpudra_problems{node="bad", reason="PolicyInvalid"}', values: 1x40}
      - {series: 'gpudra_problems{node="good", gpu="a", reason="Cordoned"}', values: 1x40}
      - {series: 'gpudra_claim_operation_duration_seconds_count{node="bad", result="error"}', values: 0+1x40}
      - {series: 'gpudra_claim_operation_duration_seconds_count{node="good", result="error"}', values: 0x10 1x30}
      - {series: 'gpudra_gpu_temperature_celsius{node="bad", gpu="a"}', values: 95x40}
      - {series: 'gpudra_gpu_temperature_celsius{node="good", gpu="a"}', values: 85x40}
    alert_rule_test:
      - alertname: GpudraDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: bad, severity: critical}
            exp_annotations:
              summary: "gpudra on bad does not answer, so GPU pods there can neither start nor end. Read its pod's log."
      - alertname: GpudraNotReady
        eval_time: 11m
        exp_alerts:
          - exp_labels: {node: bad, severity: critical}
            exp_annotations:
              summary: "bad offers no working GPU. `kubectl gpu status bad` has the cure."
      - alertname: GpuUnhealthy
        eval_time: 3m
        exp_alerts:
          - exp_labels: {node: bad, gpu: a, severity: warning}
            exp_annotations:
              summary: "a on bad is sick. `kubectl gpu status bad` has the cure."
      - alertname: GpudraProblem
        eval_time: 31m
        exp_alerts:
          - exp_labels: {node: bad, reason: PolicyInvalid, severity: warning}
            exp_annotations:
              summary: "bad reports PolicyInvalid. `kubectl gpu status bad` has the cure."
      - alertname: GpuPreparesFailing
        eval_time: 14m
        exp_alerts:
          - exp_labels: {node: bad, severity: warning}
            exp_annotations:
              summary: "Claims keep failing on bad. `kubectl gpu why POD` has the cure."
      - alertname: GpuHot
        eval_time: 11m
        exp_alerts:
          - exp_labels: {node: bad, gpu: a, severity: warning}
            exp_annotations:
              summary: "a on bad is at 95 °C. Check the node's cooling."
