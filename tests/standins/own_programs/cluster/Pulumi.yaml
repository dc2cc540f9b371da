name: training-cluster
runtime: python
description: A cluster on the stand-in for Google, as a user would write it. To the target `pulumi` it is any cloud.
