"""The `pulumi` target: any cluster that a user's own Pulumi program creates."""
