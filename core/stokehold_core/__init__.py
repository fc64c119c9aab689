"""What producers and workers share: requests, results, settings and the store. Private."""
