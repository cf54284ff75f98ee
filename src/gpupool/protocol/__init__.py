"""Everything that is sent or stored, as typed values: messages, records, the job folder and the inventory."""
