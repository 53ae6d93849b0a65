# Examples for `wakegate apply` that also need the models of models.toml.

prompts:
  - name: worth an interruption
    template: |
      You guard the attention of a support lead. Wake them only for an outage, lost data
      or a customer who says that they will leave.

  - name: daily digest
    template: |
      Sum up the changes to the support tickets for {{ CurrentDate }} in five bullet points at most.

routines:
  # A small model scores each change, and a larger one has the last word on what passes.
  - name: customers at risk
    cron_expression: "*/15 * * * *"
    target_type: Agent
    target_id: triage
    wake_configuration:
      watchedEntities:
        - entityName: Support Tickets
          alias: tickets
      wakeGate:
        skipIfUnchanged: true
        tier2Decision:
          question: Does a ticket show a customer who is about to leave?
          wakeIfAtLeast: 60
        tier3WakePromptId: worth an interruption
        shadow: true # wake anyway for now; `wakegate quality` shows what the gate would have missed
      limits:
        maxTokensPerDay: 200000

  - name: ticket digest
    cron_expression: "0 8 * * 1-5"
    target_type: Prompt
    target_id: daily digest
    wake_configuration:
      watchedEntities:
        - entityName: Support Tickets
      wakeGate:
        skipIfUnchanged: true
