/* An ordinary PETSc program in C, which knows nothing of Python. It solves one implicit step of
   three species that react stiffly and diffuse along a line.

   Build it as any PETSc program, then choose the preconditioner when you run it:

       mpicc solve_from_c.c -I$PETSC_DIR/include -L$PETSC_DIR/lib -Wl,-rpath,$PETSC_DIR/lib -lpetsc
       mpiexec -n 2 ./a.out -pc_type pbjacobi
       mpiexec -n 2 ./a.out -python -pc_type python -pc_python_type petsctorch.BlockJacobi
*/
#include <petscksp.h>

int main(int argc, char **argv)
{
  const PetscScalar own[]       = {103, -20, 0, -100, 73, -5, 0, -50, 8};
  const PetscScalar neighbour[] = {-1, 0, 0, 0, -1, 0, 0, 0, -1};
  PetscInt          cells = 1000, first, last, iterations;
  PetscReal         error;
  Mat               A;
  Vec               x, b;
  KSP               ksp;

  PetscCall(PetscInitialize(&argc, &argv, NULL, NULL));
  PetscCall(PetscOptionsGetInt(NULL, NULL, "-cells", &cells, NULL));

  PetscCall(MatCreateFromOptions(PETSC_COMM_WORLD, NULL, 3, PETSC_DECIDE, PETSC_DECIDE, 3 * cells, 3 * cells, &A));
  PetscCall(MatGetOwnershipRange(A, &first, &last));
  for (PetscInt cell = first / 3; cell < last / 3; cell++) {
    const PetscInt left = cell - 1, right = cell + 1;

    PetscCall(MatSetValuesBlocked(A, 1, &cell, 1, &cell, own, INSERT_VALUES));
    if (left >= 0) PetscCall(MatSetValuesBlocked(A, 1, &cell, 1, &left, neighbour, INSERT_VALUES));
    if (right < cells) PetscCall(MatSetValuesBlocked(A, 1, &cell, 1, &right, neighbour, INSERT_VALUES));
  }
  PetscCall(MatAssemblyBegin(A, MAT_FINAL_ASSEMBLY));
  PetscCall(MatAssemblyEnd(A, MAT_FINAL_ASSEMBLY));

  /* The exact solution is 1 everywhere. */
  PetscCall(MatCreateVecs(A, &x, &b));
  PetscCall(VecSet(x, 1));
  PetscCall(MatMult(A, x, b));

  PetscCall(KSPCreate(PETSC_COMM_WORLD, &ksp));
  PetscCall(KSPSetOperators(ksp, A, A));
  PetscCall(KSPSetTolerances(ksp, 1e-10, PETSC_CURRENT, PETSC_CURRENT, PETSC_CURRENT));
  PetscCall(KSPSetFromOptions(ksp));
  PetscCall(KSPSolve(ksp, b, x));

  PetscCall(KSPGetIterationNumber(ksp, &iterations));
  PetscCall(VecShift(x, -1));
  PetscCall(VecNorm(x, NORM_INFINITY, &error));
  PetscCall(PetscPrintf(PETSC_COMM_WORLD, "%" PetscInt_FMT " iterations, error %.1e\n", iterations, (double)error));

  PetscCall(KSPDestroy(&ksp));
  PetscCall(VecDestroy(&x));
  PetscCall(VecDestroy(&b));
  PetscCall(MatDestroy(&A));
  PetscCall(PetscFinalize());
  return 0;
}
