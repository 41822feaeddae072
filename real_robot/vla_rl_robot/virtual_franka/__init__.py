"""The virtual Franka: the tabletop simulator behind a real arm's controller and topics."""
