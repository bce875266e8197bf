import sys

for epoch in range(1, 11):
    print(f"epoch {epoch} val_loss: {(float(sys.argv[1]) - 0.3) ** 2 + 1 / epoch:.6f}")
