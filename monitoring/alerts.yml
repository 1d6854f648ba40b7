# Alerting rules for Prometheus. They expect the gateways to be scraped as the job "partywall".
# The thresholds for errors and latency are starting points: set them to your own SLO.
groups:
  - name: partywall-isolation
    rules:
      - alert: PartywallQuarantined
        expr: max by (model, role) (partywall_state{state="quarantined"}) == 1
        labels: { severity: critical }
        annotations:
          summary: The {{ $labels.role }} runtime of {{ $labels.model }} is quarantined.
          description: Run `partywall incident list`.
      - alert: PartywallGatewayClosed
        expr: partywall_gateway_closed == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses every request, for an incident in the gateway."
          description: Run `partywall incident list`.
      - alert: PartywallProtectionLost
        expr: >-
          partywall_protection{protection="partitioned"} == 1
          and on (instance, model, role) partywall_state{state="serving"} == 1
          and on (instance, model, role) max_over_time(partywall_protection{protection="guarded"}[1d])
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} was guarded, and now has a replica that is not."
          description: Run `partywall model list`, and consider `require_guard`.
      - alert: PartywallSentinelSilent
        expr: time() - partywall_sentinel_timestamp_seconds > 3600
        labels: { severity: warning }
        annotations:
          summary: No probe of {{ $labels.model }} has ended for an hour.
          description: Read the log of {{ $labels.instance }}.

  - name: partywall-service
    rules:
      - alert: PartywallGatewayDown
        expr: up{job="partywall"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: It has stopped, or Prometheus's credential has been revoked.
      - alert: PartywallLedgerFailing
        expr: partywall_ledger_failing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses requests, since it cannot write the ledger."
          description: Check the database and its disk.
      - alert: PartywallReplicaDown
        expr: >-
          min by (model, role, replica) (partywall_replica_up unless partywall_replica_draining == 1)
          == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The replica {{ $labels.replica }} of {{ $labels.model }} is not serving.
          description: "`partywall model list` gives the cause."
      - alert: PartywallErrorRate
        expr: >-
          sum(rate(partywall_responses_total{status=~"5..", route!~"/health|/ready"}[5m]))
          / sum(rate(partywall_responses_total{route!~"/health|/ready"}[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of requests are failing.
          description: The access log has each one's error code.
      - alert: PartywallSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (gen_ai_request_model, le)
          (rate(gen_ai_server_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in twenty waits over 5 s for {{ $labels.gen_ai_request_model }}.
          description: Compare the time in the queue, and add a replica if that is most of it.
      - alert: PartywallTaskDying
        expr: >-
          increase(partywall_task_deaths_total[15m]) > 0
          or (partywall_task_deaths_total unless partywall_task_deaths_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: The task "{{ $labels.task }}" has died on {{ $labels.instance }}.
          description: It was started again. The log says where it died.
      - alert: PartywallReloadRefused
        expr: partywall_reload_refused == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its config, and runs on the one before."
          description: A restart would read the bad one. The console gives the cause.
