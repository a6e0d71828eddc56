import torch

from fedbeat.learners import lbfgs


def test_the_search_reaches_the_ridge_solution_and_follows_a_new_penalty():
    torch.manual_seed(0)
    x, y = torch.randn(50, 6).double() * torch.arange(1, 7), torch.randn(50).double()
    search = lbfgs.Search(torch.zeros(6).double())
    for strength, evaluations in ((100.0, 20), (1.0, 10)):

        def ridge(point, strength=strength):
            return strength * float(point @ point) / 2, strength * point

        if search.point is not None:
            search = lbfgs.plan_step(search, ridge, torch.clone, 10.0)
        for _ in range(evaluations):
            errors = x @ search.trial - y
            search, is_better = lbfgs.record_trial(search, errors @ errors / 2, x.T @ errors, ridge)
            if is_better:
                search = lbfgs.plan_step(search, ridge, torch.clone, 10.0)
        solution = torch.linalg.solve(x.T @ x + strength * torch.eye(6), x.T @ y)
        torch.testing.assert_close(search.point, solution, atol=1e-4, rtol=0)
