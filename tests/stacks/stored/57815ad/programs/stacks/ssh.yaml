# Machines that you already have. Each needs Python 3.10 or newer, and must let you in with a key.
pools:
  lab:
    cloud: ssh
    hosts: [me@gpu1.example.com, me@gpu2.example.com]
