"""The daemon. It is internal: run it as ``arena-broker``, and use it through its protocol.

Each package imports only from those after it: ``daemon``, ``service``, ``buffers``, ``clients``,
``rpc``, ``budget``, ``telemetry``. Any of them may import the plain modules beside this file.
"""
