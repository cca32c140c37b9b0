"""The loopback server, the Prologix adapter and the SCPI parser. None of them depends on the circuit."""
