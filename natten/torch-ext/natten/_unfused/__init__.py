"""The two halves of attention as operations of their own, with the weights between them in memory."""
