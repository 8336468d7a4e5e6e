"""Operations on single columns: their names, numbers, labels and distinct rows."""
