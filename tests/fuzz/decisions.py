"""The source of every choice in a random program: a seed, or Hypothesis, which can then shrink the program."""

import bisect
import itertools
import random

_FINENESS = 1000


class Decisions:
    """A little of `random.Random`. A draw of zero makes the plainest choice: the first, or that nothing happens."""

    def __init__(self, below, group=lambda function: function()):
        self.below, self.group = below, group
        """`below(n)` draws from `range(n)`. `group(function)` marks draws that may be deleted together."""

    @staticmethod
    def of(source):
        return source if isinstance(source, Decisions) else Decisions(random.Random(source).randrange)

    def repeatable(self):
        """A function that gives decisions which are the same each time, for code that is traced more than once."""
        made = []

        def again():
            positions = itertools.count()

            def below(count):
                if (position := next(positions)) == len(made):
                    made.append(self.below(count))
                return made[position] % count

            return Decisions(below)

        return again

    def random(self):
        return 1 - (self.below(_FINENESS) + 0.5) / _FINENESS

    def randrange(self, count):
        return self.below(count)

    def randint(self, least, most):
        return least + self.below(most - least + 1)

    def getrandbits(self, count):
        return self.below(2**count)

    def choice(self, options):
        return options[self.below(len(options))]

    def choices(self, options, k):
        return [self.choice(options) for _ in range(k)]

    def weighted(self, weights):
        totals = list(itertools.accumulate(weights.values()))
        return list(weights)[bisect.bisect(totals, (1 - self.random()) * totals[-1])]

    def sample(self, options, count):
        left = list(options)
        return [left.pop(self.below(len(left))) for _ in range(count)]

    def shuffle(self, items):
        items[:] = self.sample(items, len(items))
