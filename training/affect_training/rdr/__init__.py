"""The models of Retrieve-Discriminate-Rewrite, and how each is trained and scored."""
