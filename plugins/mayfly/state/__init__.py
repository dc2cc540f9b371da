"""What any machine needs in order to finish a run: leases, heartbeats, claims and Pulumi's stacks."""
