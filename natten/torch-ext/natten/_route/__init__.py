"""From a public function to a backend: eager or recorded, with or without derivatives."""
