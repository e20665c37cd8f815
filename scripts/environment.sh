# Creates and enters the project's environment. Sourced by scripts/run and scripts/test.
#
# Set-up is a chain of steps. A finished step leaves a copy of the file it was made from, so an
# interrupted set-up goes on from the step it was in, and an edit to that file repeats the step.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
home=${PETSCTORCH_ENV:-$root/.environment}
[[ $home == /* ]] || home=$PWD/$home
prefix=$home/prefix
finished=$home/finished

say() { printf 'petsctorch: %s\n' "$*" >&2; }

is_finished() { [[ -f $finished/$1 && "$(<"$finished/$1")" == "$root"$'\n'"$(<"$root/$2")" ]]; }

# step NAME FILE: run install_NAME, unless it has finished since FILE last changed.
step() {
    is_finished "$1" "$2" && return
    mkdir -p "$finished"
    (
        # Ranks started together wait for one set-up. macOS has no flock.
        if command -v flock >/dev/null; then flock 9; fi
        is_finished "$1" "$2" && exit
        "install_$1" 9>&-
        { echo "$root"; cat "$root/$2"; } >"$finished/$1.new"
        mv "$finished/$1.new" "$finished/$1"
    ) 9>"$home/lock" >&2 </dev/null
}

find_conda() {
    command -v micromamba || command -v mamba || command -v conda || {
        # Shell set-ups define these tools as functions, which a script doesn't inherit.
        local program=${MAMBA_EXE:-${CONDA_EXE:-}}
        [[ -x $program ]] && echo "$program"
    }
}

create_with_conda() {
    local conda
    conda=$(find_conda)
    say "creating the environment in $home with ${conda##*/}: about a minute, once"
    # Downloads are cached, so starting a half-made prefix again costs little.
    rm -rf "$prefix"
    CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
        "$conda" env create --quiet --prefix "$prefix" --file "$1"
}

install_petsc() {
    rm -f "$finished"/*
    if find_conda >/dev/null; then
        create_with_conda "$root/environment.yml"
    else
        say "found no micromamba, mamba or conda, any of which would set up in about a minute"
        "$root/scripts/build-petsc" "$prefix"
    fi
}

install_project() {
    say "installing petsctorch"
    "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore --editable "$root[petsc]"
}

install_development() {
    say "adding the development packages: about 5 minutes, once, most of it to compile Clawpack"
    if [[ -d $prefix/conda-meta ]]; then
        "$(find_conda)" install --quiet --yes --prefix "$prefix" \
            --override-channels --channel conda-forge gfortran gcc gxx
    elif ! command -v gfortran >/dev/null; then
        say "Clawpack needs gfortran, which is not on the PATH (Debian: apt install gfortran)"
        return 1
    fi
    PATH=$prefix/bin:$PATH \
        "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore --editable "$root[dev]"
}

enter_environment() {
    step petsc environment.yml
    step project pyproject.toml
    export PATH=$prefix/bin:$PATH PYTHONNOUSERSITE=1
    # A PETSc from elsewhere must not be mixed with this environment's petsc4py.
    unset PETSC_DIR PETSC_ARCH
    # The one effect of conda's activation that matters: PETSc calls MKL with gfortran's conventions.
    export MKL_INTERFACE_LAYER=${MKL_INTERFACE_LAYER:-LP64,GNU}
    # Open MPI refuses to run as root, or with more ranks than cores, unless told to.
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy:-:oversubscribe}
}
